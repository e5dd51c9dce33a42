"""Programs for those who work on Paddock. CONTRIBUTING.md says when to run them."""
