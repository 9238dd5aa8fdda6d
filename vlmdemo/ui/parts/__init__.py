"""What the tabs share. `tabs/` has their base classes. Each other folder has all the files of one part."""
