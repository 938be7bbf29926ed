"""Planning a job, and running it: in this process, or on Flower with processes that we own."""
