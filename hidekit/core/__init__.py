"""What every other part uses: errors, files, progress, devices and the types of settings."""
