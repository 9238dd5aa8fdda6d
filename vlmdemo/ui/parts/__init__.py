"""What the tabs share. `tabs/` has their base classes. Each other folder has one component, with all of its files."""
