"""The mesh, hosts, hardware, files, fingerprints, locks, progress bars and the output directory."""
