"""What every other package uses: settings, errors, notes, units and the bundled files."""
