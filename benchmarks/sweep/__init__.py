"""Every public source and device function, through a default loader, beside its obvious peer."""
