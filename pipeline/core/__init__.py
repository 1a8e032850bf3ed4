"""What every other package uses: records, errors, hashes, limits, files and devices."""
