"""Figure style and export, and notebook output."""
