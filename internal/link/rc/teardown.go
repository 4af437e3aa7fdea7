package rc

// StopSending implements [link.Polled].
func (l *Link) StopSending() { l.state = max(l.state, stopped) }

// Disconnect implements [link.Polled].
func (l *Link) Disconnect() bool {
	if l.discarded {
		return true
	}
	l.qp.Stop()
	return l.qp.Stopped()
}

// Drain implements [link.Polled]. What cannot be polled will be sent again.
func (l *Link) Drain() {
	for more := !l.discarded; more; {
		for l.Backlog() {
			l.Process(false)
		}
		l.Poll()
		more = l.arrivals.polled > 0
		l.Process(false)
	}
	l.state = drained
}

// Destroy implements [link.Polled]. Memory windows must go before their queue pair.
func (l *Link) Destroy() {
	if l.discarded {
		return
	}
	l.loans.closeStaging()
	l.registrar.keys.RevokeAll()
	l.qp.Close()
}

// Release implements [link.Polled]. Only now that the queue pair is gone is it
// certain that no request reads or writes the memory that it was posted with.
func (l *Link) Release() {
	if l.discarded {
		return
	}
	l.sends.retire(l.sends.posted)
	l.transfers.release()
	l.registrar.close()
	l.receives.release()
	l.floor.Release()
}

// Discard implements [link.Polled].
func (l *Link) Discard() {
	l.Disconnect()
	l.Destroy()
	l.Release()
	l.state, l.discarded = drained, true
}
