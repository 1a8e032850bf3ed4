"""`doctor`: checking and measuring the user's own machine."""
