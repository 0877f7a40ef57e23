"""What people look at: progress, plots and attention pages."""
