"""Training the structure tagger: ``python -m ata_integrations.training``."""
