"""The incident campaign: seeded jobs, with one fault or none, scored by what ranktrack says about them."""
