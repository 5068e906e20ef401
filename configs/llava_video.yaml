# LLaVA-Video-7B: OneVision's single-image model, tuned on 64 frames a video.
# Departs from the paper: one newline token follows each frame, not each row of its grid; each frame is preceded by
# its time, in place of one sentence that lists the times; a video under 8 s gives fewer than 64 frames.
base: onevision_video.yaml
output_dir: runs/llava-video
video: {fps: 8, max_frames: 64, timestamps: true}
data:
  train: [{path: data/llava_video_178k.yaml}]
