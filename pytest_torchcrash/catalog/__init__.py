"""The repros folder becomes modes, scripts and expectations."""
