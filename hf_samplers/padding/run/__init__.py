"""What is kept from call to call: checks, notes, and passes that have run ahead."""
