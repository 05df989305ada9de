"""Running a call on copies, and comparing all that its caller could see."""
