"""A holding, offered to stock readers too: as a replica, or in a slot of a trainer's version."""
