"""The types of attributes, one file each: how a value is checked, stored, decoded, previewed and exported."""
