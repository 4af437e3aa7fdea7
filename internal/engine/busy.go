package engine

// A connection is busy once its socket has carried this much payload or this many records
// of it, in both directions together. By then RDMA would have saved what it costs to set up.
const (
	busyBytes   = 1 << 20
	busyRecords = 200
)

// announceIfBusy calls Config.Busy, once.
func (e *Engine) announceIfBusy() {
	busy, sent := e.cfg.Busy, e.stats.TCP
	if busy == nil || e.stream.End.Ended() || e.stream.End.Closed() {
		return
	}
	if uint64(sent.Bytes)+e.stream.Received() < busyBytes && sent.Transfers+e.tcp.PayloadRecords < busyRecords {
		return
	}
	e.cfg.Busy = nil
	e.inBackground(busy, func() {})
}
