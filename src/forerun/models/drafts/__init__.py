"""What the layers below the drafters know of them: how to recognise one, and how one works."""
