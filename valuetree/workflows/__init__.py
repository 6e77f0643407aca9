"""The commands' work, which joins the stages below."""
