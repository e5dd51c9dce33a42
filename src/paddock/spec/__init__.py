"""Plain data that crosses module and process boundaries."""
