"""What is built on a model's answers, apart from how they travel."""
