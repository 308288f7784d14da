"""distread"""
