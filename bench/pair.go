package bench

// In the benchmarks between two ranks, rank 1, the client, starts each iteration
// and times it.

func pingpong(r *rank) step {
	peer := r.to(1 - r.id)
	if r.id == 0 {
		return func(size int) error {
			if err := peer.receive(size, 1); err != nil {
				return err
			}
			return peer.send(size, 1)
		}
	}
	return func(size int) error {
		if err := peer.send(size, 1); err != nil {
			return err
		}
		return peer.receive(size, 1)
	}
}

// oneWay sends Plan.Window messages on every connection, and waits for a byte
// back on each: a Write that has returned may not have been delivered.
func oneWay(r *rank) step {
	var lanes []step
	for _, peer := range r.links[1-r.id] {
		lane := func(size int) error {
			if err := peer.send(size, r.plan.Window); err != nil {
				return err
			}
			return peer.await()
		}
		if r.id == 0 {
			lane = func(size int) error {
				if err := peer.receive(size, r.plan.Window); err != nil {
					return err
				}
				return peer.signal()
			}
		}
		lanes = append(lanes, lane)
	}
	return r.together(lanes...)
}

// bothWays needs no acknowledgement, since neither rank can get more than one
// iteration ahead of the other.
func bothWays(r *rank) step {
	peer := r.to(1 - r.id)
	return r.together(
		func(size int) error { return peer.receive(size, r.plan.Window) },
		func(size int) error { return peer.send(size, r.plan.Window) },
	)
}
