# Generated objects on cluttered backgrounds. Needs no files.
name: shapes
