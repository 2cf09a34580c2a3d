"""Evidence that the modules compute the right thing: probes, trial inputs and seeded weights."""
