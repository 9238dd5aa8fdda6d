"""The Export dialog, with which a visitor keeps a chat or a comparison as a file."""
