package rdma

// A turn is a lock that is held across slow calls to a device. It is a channel
// because waiting for a mutex would stop the virtual clock of a simulated device.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take() { t <- struct{}{} }
func (t turn) give() { <-t }
