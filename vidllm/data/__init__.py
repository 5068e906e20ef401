"""From annotation files to packed rows. CPU only; knows no model."""
