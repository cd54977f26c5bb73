"""An OpenAI-compatible server. `app` takes a request, `preparing` makes a job of it, and `worker` runs the job."""
