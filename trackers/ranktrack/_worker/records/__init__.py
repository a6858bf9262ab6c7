"""Checks and copies what a user logs other than metrics: tables, histograms and images.

The caller may change a tensor or a list as soon as the call returns, and must never wait for the GPU. So a
kind of record has two halves. The caller's thread checks the input and copies it, or queues a copy on the
GPU. The worker's thread calls `read` until that copy has arrived, and then does the slow work.
"""
