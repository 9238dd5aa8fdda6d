"""What every other package uses: settings, options, errors, notes, units and the bundled files."""
