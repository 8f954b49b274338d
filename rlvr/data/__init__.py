"""Problems: where they come from, how they are split, and in what order they are met."""
