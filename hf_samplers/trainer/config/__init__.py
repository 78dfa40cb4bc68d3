"""Our options, and what a trainer's class overrides."""
