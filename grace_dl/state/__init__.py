"""What a method keeps between steps, and how it is rolled back, saved, loaded and fitted to another job."""
