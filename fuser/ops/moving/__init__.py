"""Operations that move elements: views, reshapes, resizes, gathers and stores."""
