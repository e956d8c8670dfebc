"""Per-camera state and keyframe scheduling, for live streams and replays."""
