"""The pages under /ui. They read from the platform, and change it only through the JSON API."""
