"""Finds image files, video files and ROS recordings, and decodes them to frames."""
