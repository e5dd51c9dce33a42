"""What is built on backends: decisions and their calibration."""
