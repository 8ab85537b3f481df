"""The parts of a saved model folder, each in the form that its base has."""
