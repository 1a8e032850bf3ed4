"""What people read: tables, pictures and pages."""
