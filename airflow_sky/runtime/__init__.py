"""The classes whose import paths are stored in users' XComs. Nothing here may move."""
