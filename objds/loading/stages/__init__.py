"""What happens to rows between the gather and the loop: decoding and transforms."""
