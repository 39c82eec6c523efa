"""The one pipeline from the splits that a user gives to tables that are ready to plan."""
