package cuda

import "sync"

// memo remembers the successes of a function. Racing callers may each compute a value; none waits for another.
type memo[K comparable, V any] struct {
	// limit, if set, is the number of values after which all are forgotten.
	limit int

	mutex  sync.RWMutex
	values map[K]V
}

func (m *memo[K, V]) get(key K, compute func() (V, error)) (V, error) {
	m.mutex.RLock()
	value, known := m.values[key]
	m.mutex.RUnlock()
	if known {
		return value, nil
	}
	value, err := compute()
	if err != nil {
		return value, err
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.values == nil || len(m.values) == m.limit {
		m.values = map[K]V{}
	}
	m.values[key] = value
	return value, nil
}
