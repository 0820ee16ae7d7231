"""What the tests share: real servers, data, and stand-ins for a network and a device."""
