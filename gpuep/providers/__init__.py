"""The provider contract and the choice of a device."""
