"""Why a job stands still or has failed, and when to say so. Nothing here ends a job."""
