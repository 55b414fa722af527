"""The admin routes. Each turns a request into an assignment for `hosting.manager`, if no manifest is followed."""
