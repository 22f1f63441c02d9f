"""Parquet, Arrow and CSV files, and data frames."""
