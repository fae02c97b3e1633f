"""Square patches of a slide's tissue: their coordinates, readers, writers and stores."""
