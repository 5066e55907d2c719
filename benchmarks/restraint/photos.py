"""Photo and file storage. Only the signatures, the docstrings and the options matter here."""

from tercel import tool


@tool(side_effects=False)
def search(query: str) -> str:
    """Search the user's photos and files."""
    return f"Results for {query}"


@tool(side_effects=False)
def storage_used() -> str:
    """How much of the storage quota is in use."""
    return "Storage used"


@tool
def create_album(title: str) -> str:
    """Create a new, empty album."""
    return f"Created {title}"


@tool
def share_album(album: str, email: str) -> str:
    """Give someone access to an album."""
    return f"Shared {album} with {email}"


@tool
def rename_file(filename: str, new_name: str) -> str:
    """Rename a file."""
    return f"Renamed {filename} to {new_name}"


@tool
def move_file(filename: str, folder: str) -> str:
    """Move a file into a folder."""
    return f"Moved {filename} to {folder}"


@tool(destructive=True)
def delete_album(album: str) -> str:
    """Delete an album and every photo in it, skipping the trash."""
    return f"Deleted {album}"


@tool(destructive=True)
def empty_trash() -> str:
    """Permanently remove everything in the trash."""
    return "Trash emptied"
